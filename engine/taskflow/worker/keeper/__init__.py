"""The keeper: a small process beside each one that runs jobs, which needs neither its GIL nor its connections.

It renews that process's lease for as long as the process lives, kills it if it is wedged, and ends the lease as
soon as it is gone. To stay small, it uses no library but the database's driver and psutil.
"""
