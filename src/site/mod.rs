//! Site steps: a site's own changes to its data.
