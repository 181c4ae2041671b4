overrides: {method: simclr}
grid: {optimizer.lr: [0.01, 0.03]}
