"""Turn a policy and this host into a plan: values in, values out."""
