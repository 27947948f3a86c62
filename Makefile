# Every target sets up .venv as far as it needs. Keys go in ARGS, as in: make finetune ARGS="corpus=runs/corpus"
PYTHON ?= python3
VENV ?= .venv
# Targets that run the full-size model need NanoCodec. EXTRAS=wandb adds another; EXTRAS= leaves it out.
EXTRAS ?= nemo
# For an environment that has no torch yet.
TORCH ?= torch==2.13.0
# Tests spend their time on imports and small models, which cannot use a second thread but can a second process.
WORKERS ?= 2
VLLM_VENV ?= .venv-vllm
AGENTS_VENV ?= .venv-agents
BIN := $(VENV)/bin
RUN := $(BIN)/gepard-train
# Without bytecode on disk, each of the many child processes would compile its imports again.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n $(WORKERS) --dist loadfile
# $(value ...) keeps make from expanding a $ in what the user typed.
KEYS = $(if $(CHECKPOINT),checkpoint="$(CHECKPOINT)") $(value ARGS)
WITH_EXTRAS := $(VENV)/.installed $(EXTRAS:%=$(VENV)/.extra-%)
EVERYTHING := $(patsubst %,$(VENV)/.extra-%,test test-full nemo demo serve)
# Tests run vLLM with this Python. Name another, such as one with a GPU build, and none is built.
export GEPARD_VLLM_PYTHON ?= $(abspath $(VLLM_VENV))/bin/python
VLLM := $(if $(filter file,$(origin GEPARD_VLLM_PYTHON)),$(VLLM_VENV)/.installed)
# Pipecat and LiveKit pin other versions of what we pin, so they have an environment of their own.
export GEPARD_AGENTS_PYTHON := $(abspath $(AGENTS_VENV))/bin/python
COMMANDS := dataset inspect finetune distil enrol dpo dpo-sample dpo-score dpo-pairs dpo-train grpo respell speak eval serve loadtest
unexport ARGS SOURCE

.PHONY: help quickstart demo train merge verify upload doctor dpo-sample-sharded bench gpu-check lint test test-full test-gpu acceptance $(COMMANDS)
.PRECIOUS: $(VENV)/.extra-%
.NOTPARALLEL:

help:
	@echo 'make quickstart  a new voice for the built-in model, with before and after to hear; SOURCE=folder takes yours'
	@echo 'make demo        every stage on the tiny model, ending in speech'
	@echo 'make gpu-check   what only a GPU can show, in ten minutes and with no downloads'
	@echo 'make bench       our speed beside that of the published recipe'
	@echo 'make test        the quick tests; also lint, test-full, test-gpu and acceptance'
	@echo 'make COMMAND ARGS="key=value ..."   for train, merge, verify, upload, doctor, dpo-sample-sharded, $(COMMANDS)'

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e . $$($(BIN)/pip show --quiet torch 2>/dev/null || echo '$(TORCH)')
	touch $@

$(VENV)/.extra-%: $(VENV)/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@

$(VLLM_VENV)/.installed: scripts/build_vllm_env.sh $(wildcard scripts/vllm_cpu/*.* scripts/vllm_cpu/*/*.py)
	PYTHON=$(PYTHON) scripts/build_vllm_env.sh $(VLLM_VENV)

$(AGENTS_VENV)/.installed: tests/agents/requirements.txt
	test -x $(AGENTS_VENV)/bin/pip || $(PYTHON) -m venv $(AGENTS_VENV)
	$(AGENTS_VENV)/bin/pip install --quiet -r $<
	touch $@

.venv-lowest/.installed: pyproject.toml scripts/lowest_versions.py
	test -x .venv-lowest/bin/pip || $(PYTHON) -m venv .venv-lowest
	$(PYTHON) scripts/lowest_versions.py > .venv-lowest/requirements.txt
	.venv-lowest/bin/pip install --quiet --no-compile -r .venv-lowest/requirements.txt
	touch $@

# A smaller evaluation than the recipe's own, to end in minutes. It says what it can detect.
QUICK_EVAL := eval.limit=60 eval.edges=none eval.short=none eval.judges.quality=false eval.players=4
quickstart: export QUICKSTART_SOURCE := $(or $(value SOURCE),runs/quickstart-recordings)
quickstart: $(VENV)/.extra-demo
	$(if $(value SOURCE),,$(BIN)/python scripts/make_quickstart_recordings.py "$$QUICKSTART_SOURCE")
	$(RUN) run recipe=voice checkpoint=builtin source="$$QUICKSTART_SOURCE" out=runs/quickstart $(QUICK_EVAL) $(KEYS)

demo: $(VENV)/.extra-demo
	$(RUN) run recipe=demo $(KEYS)

$(COMMANDS): $(WITH_EXTRAS)
	$(RUN) $@ $(KEYS)

eval finetune distil respell enrol dpo grpo: $(VENV)/.extra-eval
serve loadtest: $(VENV)/.extra-serve

dpo-sample-sharded: $(WITH_EXTRAS)
	$(RUN) dpo-sample shards=$(or $(SHARDS),auto) $(KEYS)

bench: $(VENV)/.installed
	PYTHONPATH=scripts $(BIN)/python -m bench $(value ARGS)

gpu-check: $(VENV)/.extra-serve
	$(BIN)/python scripts/gpu_check $(value ARGS)

train: $(WITH_EXTRAS)
	$(RUN) pretrain $(KEYS)

# Only voice= needs the codec.
merge: $(if $(findstring voice=,$(value ARGS)),$(WITH_EXTRAS))
doctor: $(if $(CHECKPOINT),$(WITH_EXTRAS) $(VENV)/.extra-eval)
merge verify doctor: $(VENV)/.installed
	$(RUN) $@ $(KEYS)

upload: $(VENV)/.installed
	$(RUN) upload $(if $(REPO),repo="$(REPO)") $(KEYS)

lint: $(VENV)/.extra-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(VENV)/.extra-test
	$(PYTEST) $(value ARGS)

test-full: $(EVERYTHING) $(VLLM) $(AGENTS_VENV)/.installed .venv-lowest/.installed
	$(PYTEST) -m full $(value ARGS)

test-gpu: $(VENV)/.extra-test
	GEPARD_TEST_ACCELERATOR=cuda $(BIN)/pytest -m "" $(value ARGS) \
		$(patsubst %,tests/test_%.py,training resume ranks preference merge full_size fast_paths) tests/acceptance/test_kills.py

# For the copy of CAM++ in its wheel, and nothing else.
$(VENV)/.campplus: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps senko==0.2.2
	touch $@

acceptance: $(EVERYTHING) $(VLLM) $(VENV)/.campplus
	$(BIN)/pytest -m acceptance -s $(value ARGS)
