"""Translation of a parsed model and the layout of its data into random variables and observations on the graph.

`translator.Translator` holds the state and dispatches on the kind of each expression. The other modules hold plain
functions, one group for each construct of the notation, which take the translator as their first argument.
"""
