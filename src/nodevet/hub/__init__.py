"""The optional fleet service: it sees silent nodes, rations disruption, and shows it all."""
