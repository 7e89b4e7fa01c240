"""The simulated machines, disks, links and broker, on which the production code runs.

They report to ledger/, and know nothing of the checks or the scenarios. Time comes only from the scheduler.

`World` holds them all. Of the simulator's subfolders it may import `ledger`.
"""
