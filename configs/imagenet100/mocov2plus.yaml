defaults: [_base, ../_methods/mocov2plus, ../_views/weak]
method_kwargs: {queue_size: 65536}
