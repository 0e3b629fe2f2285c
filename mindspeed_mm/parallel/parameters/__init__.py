"""How a parameter is sharded, by tensor parallelism or by FSDP. Internal."""
