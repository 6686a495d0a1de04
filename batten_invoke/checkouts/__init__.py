"""Checkouts: working copies with their ports and scratch directories, and their teardown.

A local run goes through three modules, each of which calls the next:

    local_runner   acquires a slot, and decides whether the run may use caches
    checkout_run   skips cached steps, and prepares a checkout for each group of the others
    gate_command   runs the setup or one step, and derives its verdict
"""
