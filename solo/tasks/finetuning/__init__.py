"""`solo finetune`: one model and one task, with an objective for each kind of target."""
