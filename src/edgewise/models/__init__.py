"""Loading a model and running it. Only this folder knows how a layer is built.

loading/ reads a language model, decoder/ traces and runs it, and classifiers/ does all that for other networks.

engine/ and methods/ use this interface, which speaks of the graph's sources, destinations and edges:

    what the model is           `graph`, `device`, `devices`, `dtype`, `vocab`, `zeros`
    what a cached token costs   `cache_bytes`, `reruns_whole_rows`
    from tokens to logits       `prefill`, `prefixes`, `embed`, `final_stream`, `logits`, `logits_of`, `generate`
    the sources' outputs        `run`, or `record` to keep a pass that will be differentiated or patched
    those of another length     `run_lined_up`, which gives them at the clean tokens
    gradients at destinations   `Gradients`, `edge_products`
    patched runs                `patch_edges`, `CircuitRunner`, `patch_stream`, `patch_mixers`

A `Classifier` (classifiers.py) has a `network` that answers the same calls, a `reader` of its inputs, and `class_of`,
`class_name` and `fills_masks` for its labels. A `Network` adds `mean_of`, for mean ablation.
"""
