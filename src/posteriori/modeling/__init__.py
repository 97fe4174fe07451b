"""Translation of model text and a data schema to an inference problem."""
