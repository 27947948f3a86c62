from helpers import ROOT
from pyarrow import parquet

from gepard_train.demo import phrases
from gepard_train.demo.recordings import dpo_prompts, texts_to_record
from gepard_train.pipeline.recipes import planned_stages


def test_held_out_sentences_are_in_nothing_that_the_demo_trains_on():
    shipped = ROOT / "data/demo/pretrain.parquet"
    table = parquet.read_table(shipped, columns=["text", "speaker"])
    trained = set(table["text"].to_pylist()).union(dpo_prompts(400), *(texts_to_record(400, voice) for voice in (0, 1)))
    test, development = set(phrases.held_out_test()), set(phrases.held_out_development())
    fragments = {text.lower() for part in ("test", "development") for text in phrases.fragments(part)}
    assert len(fragments) == 80 and not fragments & {text.lower() for text in trained}
    assert len(test) == len(development) == 80 and not test & development and not (test | development) & trained
    assert shipped.stat().st_size < 5e6 and len(set(table["speaker"].to_pylist())) == 2


def test_the_demos_figure_does_not_come_from_dpos_judge():
    stages = {stage.name: stage.config for stage in planned_stages("demo", {})}
    assert stages["samples"].recogniser == "openai/whisper-base" != stages["dpo"].judges.recogniser
    assert (stages["samples"].sentences, stages["samples"].limit) == ("test", None)
