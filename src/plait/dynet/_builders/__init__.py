"""DyNet's builders: recurrent networks and softmax layers."""
