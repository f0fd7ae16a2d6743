//! Reading, comparing, compacting, saving and restoring data with no server.
