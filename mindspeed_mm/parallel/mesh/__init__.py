"""The ranks of a job: their process groups, with the messages that their hosts exchange.

Internal.
"""
