"""The command line of train.py. An option that is part of the plan defaults to None, which means "not given"."""

import argparse
import math

import torch

from nanoweather import distributed, registry
from nanoweather.training.config import format_settings, get_named_recipe

INTEGER_RANGES = dict(max_steps=(1, 10**9), seed=(0, 2**63 - 1), workers=(0, 256))
RECIPE_HELP = """paper: the paper's architecture and training
fast: the model's additions to them, or else Muon and errors in units of change
ensemble: with --init-from, add noise and fine-tune on the CRPS
default: that of --init-from; else fast below paper size if the model has
its own, as VeinCast does; else paper"""


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return the parser of train.py's options."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter, add_help=False
    )
    add = parser.add_argument
    add("-h", "--help", action="store_true", help="show this, with the settings of --model or of every model")
    add("--model", help=f"{', '.join(registry.MODELS)},\nor the path of a model file")
    add_source = parser.add_mutually_exclusive_group().add_argument
    add_source("--data", metavar="STORE", help="default: the model's store under stores/, else the demo atmosphere")
    add_source("--demo", action="store_true", help="use the demo atmosphere even if the model's store exists")
    add("--size", choices=("paper", "small", "tiny"), help="default: paper on a store, tiny on the demo atmosphere")
    add("--recipe", choices=("paper", "fast", "ensemble"), help=RECIPE_HELP)
    add("--out", metavar="RUN", help="default: runs/MODEL, or runs/MODEL-demo. An unfinished run there is resumed")
    add("--max-steps", type=int, metavar="N", help="scale the whole schedule to N optimizer steps")
    add("--seed", type=int, metavar="N", help="of the initial weights, sample order, dropout and noise (default: 0)")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="change the settings listed below")
    add("--init-from", metavar="RUN", help="start from another run's weights, Config and standardization")
    add(
        "--precision",
        choices=distributed.PRECISIONS,
        default=distributed.get_fastest_precision(),
        help="default on this machine: %(default)s",
    )
    add("--recompute", action="store_true", help="activation checkpointing in each block: less memory, more time")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="compile each block (default: built-in models at paper size on a GPU)",
    )
    add("--replay", action="store_true", help="on a GPU, run the model's training calls as CUDA graphs")
    add("--workers", type=int, default=2, metavar="N", help="threads that read ahead on each rank (default: 2)")
    add("--minutes", type=float, default=math.inf, metavar="M", help="save and exit after this long")
    add("--save-minutes", type=float, default=15, metavar="M", help="save this often, and on validating (default: 15)")
    add("--tensorboard", action="store_true", help="also log to RUN/tensorboard")
    return parser


def parse_arguments(description: str | None) -> argparse.Namespace:
    """Parse and check the command line. --help also lists the models' settings."""
    parser = build_parser(description)
    args = parser.parse_args()
    if args.help:
        size = args.size or "paper"
        names = [registry.resolve_model_name(args.model)] if args.model else list(registry.MODELS)
        if args.recipe == "ensemble" and not args.model:
            names = [name for name in names if get_named_recipe(registry.load_model_module(name), "ensemble", size)]
        print(parser.format_help(), *(format_settings(name, size, args.recipe) for name in names), sep="\n")
        parser.exit()
    if not (args.model or args.out):
        parser.error("name a model, such as --model veincast")
    for name, (minimum, maximum) in INTEGER_RANGES.items():
        value = getattr(args, name)
        if value is not None and not minimum <= value <= maximum:
            parser.error(f"--{name.replace('_', '-')} must be from {minimum} to {maximum}, got {value}")
    if args.replay and (args.recompute or not torch.cuda.is_available()):
        parser.error("--replay needs a GPU, and cannot be combined with --recompute")
    return args
