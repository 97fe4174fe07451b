"""Components shared by importance sampling and NUTS: proposals, preconditioners, diagnostics and error estimates."""
