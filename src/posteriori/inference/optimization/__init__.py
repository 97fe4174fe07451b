"""Mode search, shared by the engines, MAP estimation and maximum likelihood."""
