"""What a user is told about a forward pass that changes the model."""

_IN_THE_RECIPE = "If the result does not depend on it, as for a value that is only logged, keep it in the recipe."
TURNS = (
    "The forward pass changes {}. Each micro-batch must see the changes of those before it, so the slots take turns, "
    f"and more slots do not make this run faster.\n  {_IN_THE_RECIPE}"
)
DIFFERS = (
    "The forward pass changes {}, in another way on each slot. It also calls collectives, so the slots cannot take "
    "turns, and the result would depend on their number.\n  Combine the changes of all ranks in the forward pass, with "
    f"torch.distributed. {_IN_THE_RECIPE}"
)
CANNOT_UNDO = (
    "The forward pass changes the weight {}, so the slots must take turns. The model is too large to keep a copy from "
    "which this step could start again.\n  Change the weight in a hook, such as after_step(), "
    "or use reproducible=true."
)
NO_COLLECTIVE_IN_TURNS = (
    "The forward pass has begun to call collectives, but the slots take turns, because it also changes the model's "
    "state.\n  Call them from the first step on, and combine that state with them. Or use slots=1."
)
