"""POMDPX, the XML format of SARSOP, DESPOT and POMDPs.jl."""
