"""One model on several devices, and the Ray cluster that ranks and replicas may run on."""
