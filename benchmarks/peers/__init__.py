"""This app beside other Python queues, on the same workloads."""
