defaults: [_base, ../_methods/dino, ../_views/asymmetric]
method_kwargs: {warmup_teacher_temperature_epochs: 50}
