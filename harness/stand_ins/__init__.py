"""Servers that speak other engines' wire formats, traps included, over one tiny model.

    stand_in = STAND_INS["vllm"](card, Options(token_seconds=0.01))
    async with stand_in.serve() as url: ...

They follow the engines' sources, so they show that an adapter fits our reading of those.
"""
