"""The one launcher of rank processes on this host.

`launch` and the testing kit's pool are both built on it:

- `fork_server` starts the processes, and ends all that are left when their caller dies.
- `processes` is the caller's handle on running ranks: messages, signals and exit codes.
- `environment` gives the ranks torchrun's variables and a store for their rendezvous.
- `failure` carries an exception from a rank to the caller.
- `teardown` closes a rank's process groups.
- `job` uses these to run one function to its end, for `launch`.

Internal.
"""
