"""Loading a model and running it. Only this folder knows how a layer is built.

loading/ reads a language model, decoder/ traces and runs it, and classifiers/ does all that for other networks.
Every kind of network has the calls below, and they are all that engine/batches.py leaves for the methods to use:

    what the model is           `graph`, `device`, `devices`, `dtype`, `vocab`, `zeros`
    what an input costs         `bytes_per_token`, `cost_of`, `scored_cost`, `kept_cost`
    from embeddings to logits   `final_stream`, `logits`, `logits_of`
    the sources' outputs        `run`, or `record` to keep a pass that will be differentiated or patched
    those of another length     `run_lined_up`, which gives them at the clean tokens
"""
