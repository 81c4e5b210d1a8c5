"""What the contract, the dispatch and the backends all use: parts, objectives and the checks of inputs."""
