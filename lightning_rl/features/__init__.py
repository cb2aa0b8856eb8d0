"""One folder a feature. Only `config.registry` names them, and none imports another."""
