//! The outcome of one set of cases.

pub(crate) struct Report {
    target: &'static str,
    /// Whether each case meets the target, and what was found.
    cases: Vec<(bool, String)>,
    summary: String,
    /// Whether the target that spans all the cases, if there is one, is met.
    summary_met: bool,
}

impl Report {
    pub(crate) fn new(target: &'static str) -> Self {
        Self {
            target,
            cases: Vec::new(),
            summary: String::new(),
            summary_met: true,
        }
    }

    pub(crate) fn case(&mut self, met: bool, found: String) {
        self.cases.push((met, found));
    }

    pub(crate) fn summary(self, summary_met: bool, summary: String) -> Self {
        Self {
            summary,
            summary_met,
            ..self
        }
    }

    /// A set without cases has shown nothing, so it fails.
    pub(crate) fn is_met(&self) -> bool {
        self.summary_met && !self.cases.is_empty() && self.cases.iter().all(|(met, _)| *met)
    }

    pub(crate) fn print_header() {
        println!(
            "{:<14}{:<8}{:<8}{:<52}found",
            "set", "result", "cases", "target"
        );
    }

    pub(crate) fn print(&self, name: &str, verbose: bool) {
        let word = |met| if met { "ok" } else { "MISSED" };
        let met = self.cases.iter().filter(|(met, _)| *met).count();
        let count = format!("{met}/{}", self.cases.len());
        println!(
            "{name:<14}{:<8}{count:<8}{:<52}{}",
            word(self.is_met()),
            self.target,
            self.summary
        );
        for (met, found) in self.cases.iter().filter(|(met, _)| verbose || !met) {
            println!("{:<14}{:<8}{found}", "", word(*met));
        }
    }
}
