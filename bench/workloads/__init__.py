"""Each module registers its workloads with `bench.harness.workload`."""
