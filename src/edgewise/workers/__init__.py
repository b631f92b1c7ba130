"""Where the model is loaded, and where its jobs run: in this process, or on Dask workers."""
