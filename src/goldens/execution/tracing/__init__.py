"""Traces and reruns, and every private API of torch that we use. A torch upgrade breaks here, or nowhere."""
