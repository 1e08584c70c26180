"""Find the best setting under a budget, while measuring as little as possible.

`space` lists the settings to try, and `strategy` directs the search, with `race` for the most
accurate setting and `fastest` for the fastest. They measure candidates through `pool`, which drops
any that fail the tests in `speed` and `accuracy`. `measurer` defines what can be measured, and
`folder_measurer` does so in a run folder. `findings` stores the result.
"""
