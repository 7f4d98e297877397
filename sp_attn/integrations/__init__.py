"""One-call integrations. Each imports its library when it is imported itself."""
