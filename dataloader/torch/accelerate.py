"""Keeps Accelerate, and so the Transformers Trainer, from swapping in torch's loader."""

from typing import Any

from dataloader.errors import ConfigError, require
from dataloader.torch.loader import DataLoader


def patch_accelerate() -> None:
    """Make every loader that Accelerate builds from now on, in this process, one of ours.

    Only the loader inside its wrappers changes, so sharding, `gather_for_metrics` and gradient
    accumulation stay its own. Wrapping one `Accelerator` would not do: `skip_first_batches` is a
    plain function that builds another loader, and the Trainer calls it on a resume.
    """
    module = require("accelerate.data_loader", "accelerate")
    if module.DataLoader is DataLoader:
        return
    wrapper = module.DataLoaderAdapter
    update_state = wrapper._update_state_dict

    def build(
        self: Any, dataset: Any, use_stateful_dataloader: bool = False, **options: Any
    ) -> None:
        dispatched = type(self) is module.DataLoaderDispatcher
        if use_stateful_dataloader and dispatched and module.PartialState().num_processes > 1:
            raise ConfigError(
                "use_stateful_dataloader=True cannot save a position while the first process reads "
                f"{type(dataset).__name__} for all of them. Pass dispatch_batches=False to "
                "DataLoaderConfiguration, or resume with skip_first_batches"
            )
        self.use_stateful_dataloader = use_stateful_dataloader
        self.base_dataloader = DataLoader(dataset, **options)
        if use_stateful_dataloader:
            self.dl_state_dict = self.base_dataloader.state_dict()

    def update_state_if_wanted(self: Any) -> None:
        if self.use_stateful_dataloader:  # else it would be copied at every batch, for nobody
            update_state(self)

    module.DataLoader = DataLoader
    wrapper.__init__, wrapper._update_state_dict = build, update_state_if_wanted
