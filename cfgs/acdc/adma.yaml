# The paper gives the views and a rate of 3e-4, but not what trains at it. We take that to be the adapters,
# and train the network at CoTTA's rate.
_BASE_: acdc/base
MODEL:
  ADAPTATION: adma
OPTIM:
  LR: 7.5e-6
ADMA:
  ADAPTERS: True
  ADAPTER_LR: 3e-4
  RESTORE: 0.01
  SCALES: [0.5, 0.75, 1, 1.25, 1.5, 1.75, 2]
