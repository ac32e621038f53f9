"""What the engine needs to know of other ranks: DTensors, sharded weights and collectives."""
