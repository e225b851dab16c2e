"""Whether a stream still gives the rows that an earlier launch trained on, found out before its folder is touched."""

from dataclasses import replace

from hf_ext.data.order import StepBatches
from hf_ext.data.stream import Stream
from hf_ext.data.workers import map_chunks
from hf_ext.outputs.checkpoints import STATE_KEY, list_checkpoints
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.owned import read_json
from hf_ext.system.console import say
from hf_ext.system.errors import UserError
from hf_ext.system.launcher import rank_count


def changed_stream(earlier: OutputFolder, stream: Stream, seed: int) -> list[str]:
    """For a run's folder or a checkpoint of the same settings."""
    whole = (c.state_file for c in list_checkpoints(earlier.path) if c.damage(read=False) is None)
    finished = earlier.read_run().trained and earlier.final.exists()
    state = read_json(earlier.trainer_state) if finished or earlier.is_checkpoint() else next(map(read_json, whole), {})
    if not (trained := state.get("stateful_callbacks", {}).get(STATE_KEY, {}).get("stream")):
        return []
    # The next step begins with the same check, in which all ranks take part. Here they could time out waiting.
    goes_on = not finished and state["global_step"] < state["max_steps"]
    if goes_on and rank_count() > 1:
        return []
    say(f"Reading the stream up to step {trained['steps']:,}, to compare it with what {earlier.path} was trained on.")
    stream = replace(stream, mapper=map_chunks)
    batches = StepBatches(stream, trained["size"], 1, 0, seed, order=trained["order"], trained=trained)
    try:
        return batches.changes()
    except UserError as error:  # A run that goes on meets this again, and stays the same run until it is mended.
        return [] if goes_on else [f"the data has changed ({str(error).rstrip('.')})"]
