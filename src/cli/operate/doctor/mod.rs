//! `warrener doctor`: what is wrong, and its cure. It changes nothing that lasts.

mod broker;
mod leader;
mod management;
mod permissions;
mod topology;

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use management::Management;
use permissions::Role;

use super::{
    Global, Output,
    output::{print, safe},
};
use crate::{
    amqp::{self, Broker, Connection, Intake, process_name},
    protocol::Namespace,
};

/// Check the broker and the namespace, and name the cure for whatever is wrong
#[derive(clap::Args)]
#[command(after_help = "\
The exit status is 1 if there is a problem. Warnings leave it 0.

Examples:
  warrener doctor
  warrener doctor --as coordinator --management-url http://localhost:15672")]
pub(crate) struct Args {
    /// Whose permissions the AMQP user should have
    #[arg(long = "as", env = "WARRENER_DOCTOR_AS", default_value = "operator")]
    role: Role,

    /// The management API, which alone shows policies. It gets the AMQP user and password,
    /// unless this URL has its own
    #[arg(long, env = "WARRENER_MANAGEMENT_URL", hide_env_values = true, value_name = "URL")]
    management_url: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    Warning,
    Problem,
    Unchecked,
}

#[derive(Debug, Serialize)]
struct Finding {
    verdict: Verdict,
    finding: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    cure: Option<String>,
}

/// What the checks look at.
struct Patient {
    broker: Broker,
    namespace: Namespace,
}

struct Report {
    output: Output,
    has_problem: bool,
}

impl Args {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let patient = Patient { broker: global.broker()?, namespace: global.namespace.clone() };
        let management = self.management_url.map(|url| Management::new(&url, &patient));
        let management = management.transpose()?;
        let mut report = Report { output: Output::new(global), has_problem: false };
        examine(&patient, self.role, management, &mut report).await?;
        Ok(ExitCode::from(u8::from(report.has_problem)))
    }
}

async fn examine(
    patient: &Patient,
    role: Role,
    management: Option<Management>,
    report: &mut Report,
) -> Result<()> {
    let (reached, findings) = broker::connections(patient).await;
    report.add("connection", Ok(findings))?;
    let Some(node) = reached else {
        return report.add("the rest", Finding::unchecked("it needs a connection", None).alone());
    };
    report.add("version", broker::version(&node).await)?;

    let is_blocked = broker::is_blocked(patient).await;
    report.add("alarms", is_blocked.clone().map(broker::alarms).map_err(Into::into))?;
    let mut overview = None;
    if is_blocked.unwrap_or(false) {
        for check in ["permissions", "leader"] {
            report.add(check, Finding::unchecked("an alarm blocks publishing", None).alone())?;
        }
    } else {
        report.add("permissions", permissions::check(patient, role).await)?;
        let findings = leader::check(patient).await.map(|(seen, findings)| {
            overview = seen;
            findings
        });
        report.add("leader", findings)?;
    }
    let overview = overview.as_ref();
    report.add("events", broker::events(patient, overview).await)?;
    report.add("topology", topology::check(patient).await)?;
    let policies = match management {
        Some(management) => management.check(patient, overview).await,
        None => {
            Finding::unchecked("AMQP does not show them", Some("pass --management-url")).alone()
        }
    };
    report.add("policies", policies)
}

impl Patient {
    async fn connect(&self) -> amqp::Result<Connection> {
        self.connect_to(&self.broker).await
    }

    async fn connect_to(&self, broker: &Broker) -> amqp::Result<Connection> {
        let name = format!("{} doctor {}", self.namespace, process_name());
        broker.connect(&name, Intake::BY_PREFETCH).await
    }
}

impl Finding {
    fn ok(finding: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Ok, finding: finding.into(), cure: None }
    }

    fn warning(finding: impl Into<String>, cure: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Warning, finding: finding.into(), cure: Some(cure.into()) }
    }

    fn problem(finding: impl Into<String>, cure: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Problem, ..Finding::warning(finding, cure) }
    }

    fn unchecked(why: impl Into<String>, cure: Option<&str>) -> Finding {
        Finding { verdict: Verdict::Unchecked, finding: why.into(), cure: cure.map(Into::into) }
    }

    fn alone(self) -> Result<Vec<Finding>> {
        Ok(vec![self])
    }
}

impl Report {
    /// A check that could not be finished says so, and the others go on.
    fn add(&mut self, check: &str, findings: Result<Vec<Finding>>) -> Result<()> {
        #[derive(Serialize)]
        struct Line<'a> {
            check: &'a str,
            #[serde(flatten)]
            finding: &'a Finding,
        }
        let broken = |error| vec![Finding::unchecked(format!("{error:#}"), None)];
        for finding in &findings.unwrap_or_else(broken) {
            self.has_problem |= finding.verdict == Verdict::Problem;
            let verdict = match finding.verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Problem => "PROBLEM",
                Verdict::Unchecked => "not checked",
            };
            let words = format!("{check:12} {verdict:12} {}", finding.finding);
            self.output.say(&Line { check, finding }, words)?;
            if let Some(cure) = finding.cure.as_ref().filter(|_| !self.output.json) {
                print(&format!("{:25} → {}", "", safe(cure)))?;
            }
        }
        Ok(())
    }
}
