# MSN's setting, with the power-law prior of Assran et al. (2023).
defaults: [msn]
method: pmsn
max_epochs: 300
