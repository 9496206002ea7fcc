"""Every interface against its counterpart, on inputs that dimfold is not tuned to."""
