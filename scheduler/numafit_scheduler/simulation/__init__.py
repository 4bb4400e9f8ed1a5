"""The extender's filter and scoring against a model of the stock scheduler, on virtual nodes."""
