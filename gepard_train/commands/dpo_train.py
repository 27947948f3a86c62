from gepard_train.commands import dpo

Config = dpo.Config


def run(config: Config) -> None:
    dpo.run(config, ["train"])
