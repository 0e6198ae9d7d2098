//! The faults that a test has scripted, and whether each has fired.

use std::panic::Location;

use crate::{Fault, Reply, Request, When};

pub(super) struct Rule {
    pub(super) when: When,
    pub(super) fault: Fault,
    /// How many more requests it applies to.
    pub(super) left: usize,
    /// Where the test scripted it, for as long as it still has to fire.
    pub(super) unfired: Option<&'static Location<'static>>,
}

#[derive(Default)]
pub(super) struct Script(Vec<Rule>);

impl Script {
    pub(super) fn add(&mut self, rule: Rule) {
        self.0.push(rule);
    }

    /// Runs the rules in order. Returns the reply as they left it, and the faults that act on the wire.
    pub(super) fn apply(&mut self, request: &Request, mut reply: Reply) -> (Reply, Vec<Fault>) {
        let mut faults = Vec::new();
        for rule in self.0.iter_mut().filter(|rule| rule.left > 0 && rule.when.matches(request)) {
            let fault = match &rule.fault {
                Fault::Choose(choice) => choice(request, &reply),
                fault => Some(fault.clone()),
            };
            let Some(fault) = fault.filter(|fault| fault.reaches(request, &reply)) else { continue };
            rule.left -= 1;
            rule.unfired = None;
            match fault {
                Fault::Edit(edit) => reply = edit(request, reply),
                Fault::IgnoreRange if reply.status == 206 => reply = Reply::of(&reply.body),
                fault => faults.push(fault),
            }
        }
        (reply, faults)
    }

    /// A test whose fault never fired has not tested what it says.
    pub(super) fn assert_all_fired(&self) {
        let unfired = |rule: &Rule| Some(format!("{} for {:?}", rule.unfired?, rule.when));
        let unfired: Vec<String> = self.0.iter().filter_map(unfired).collect();
        assert!(unfired.is_empty(), "a scripted fault never fired: {}", unfired.join("; "));
    }
}
