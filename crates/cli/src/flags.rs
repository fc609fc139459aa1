//! Flags and value parsers that several commands share.

/// Where a node keeps its state, unless `--state-dir` says otherwise.
pub const NODE_STATE_DIR: &str = "/var/lib/farside";

pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    let authority = text.parse::<axum::http::uri::Authority>();
    let is_valid = authority.is_ok_and(|parsed| parsed.port().is_some() && !text.contains('@'));
    is_valid.then(|| text.into()).ok_or("write it as HOST:PORT")
}

#[derive(clap::Args, Clone, Copy, Default)]
pub struct EmergencyArgs {
    /// In an emergency: start outside maintenance windows
    #[arg(long)]
    pub ignore_windows: bool,
    /// In an emergency: start even if a site's partners are down or changing
    #[arg(long)]
    pub ignore_budgets: bool,
}

impl EmergencyArgs {
    /// Says what it overrides, and returns whether that is anything.
    pub fn announce(&self) -> bool {
        if self.ignore_windows {
            eprintln!("Overriding maintenance windows: sites may be interrupted at any time.");
        }
        if self.ignore_budgets {
            eprintln!("Overriding budgets: sites that back each other up may be down together.");
        }
        self.ignore_windows || self.ignore_budgets
    }
}
