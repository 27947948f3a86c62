"""JSON manifests whose rows are nested, as lhotse and Label Studio write them, made into plain rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any


def is_list_of_recordings(keys: list[str]) -> bool:
    """lhotse keeps the paths in one manifest, and the texts in another."""
    return {"sources", "sampling_rate"} <= set(keys) and "supervisions" not in keys


def recordings_beside(supervisions: Path) -> Path:
    return supervisions.with_name(supervisions.name.replace("supervisions", "recordings"))


def _supervision(row: dict[str, Any], recording: dict[str, Any] | None, offset: float) -> dict[str, Any]:
    channel = row.get("channel", 0)
    channels = channel if isinstance(channel, list) else [channel]
    audio, place = row["recording_id"], None
    for source in recording["sources"] if recording else ():
        if channels[0] in source["channels"]:
            # A source that is a command or an address is never run or fetched. The recording is sought by its id.
            audio = source["source"] if source["type"] == "file" else audio
            place = source["channels"].index(channels[0]) if len(channels) == 1 < len(source["channels"]) else None
    times = {"offset": offset + float(row["start"]), "duration": float(row["duration"])}
    return {"audio": audio, "text": row.get("text"), "speaker": row.get("speaker"), "channel": place} | times


def _task(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Its last annotation's texts. A region's label is its speaker."""
    data = task["data"]
    audio = next((data[key] for key in ("audio", "audio_url", "url", "video") if key in data), task.get("file_upload"))
    done = [one for one in task["annotations"] if not one.get("was_cancelled")]
    results = done[-1]["result"] if done else []
    speakers = {one.get("id"): one["value"]["labels"][0] for one in results if one.get("value", {}).get("labels")}
    rows = [
        {"audio": audio, "text": " ".join(value["text"]), "speaker": speakers.get(one.get("id"), data.get("speaker"))}
        | {"start": value.get("start"), "end": value.get("end")}
        for one in results
        if "text" in (value := one.get("value", {}))
    ]
    return rows or [{"audio": audio, "text": None}]


def rows_in(record: Any, recordings: dict[str, Any]) -> Iterator[Any]:
    """Any other record is its own row. One that is damaged gives the error, in place of its rows."""
    if not isinstance(record, dict):
        yield record
        return
    try:
        if "supervisions" in record:
            start = float(record["start"])
            rows = [_supervision(one, record.get("recording"), start) for one in record["supervisions"]]
            rows = rows or [{"audio": record["recording"]["id"], "text": None}]
        elif {"recording_id", "start", "duration"} <= record.keys() and "audio_filepath" not in record:
            rows = [record | _supervision(record, recordings.get(record["recording_id"]), 0)]
        elif "annotations" in record and "data" in record:
            rows = _task(record)
        else:
            rows = [record]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        yield error
    else:
        yield from rows
