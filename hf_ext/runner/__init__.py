"""The runner's manners: what `hf_ext.run` adds to the drop-in Trainer."""
