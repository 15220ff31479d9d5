//! Reports and the driver, as another front end would use them.

use meshplan::{
    Backend, Finding, Job, Launch, Mesh, OpenMesh, Plan, ReduceOp, Rules,
    driver::{BackendChoice, Driver, Program, RunInfo},
    report::{self, AxesOptions, PlanOptions, ReportError, shown_views},
};

fn job(settings: &str) -> Job {
    let mut job = Job::default();
    for (key, value) in settings.split(' ').filter_map(|setting| setting.split_once('=')) {
        job.set(key, value).unwrap();
    }
    job
}

fn driver() -> Driver {
    Driver::new(Launch::detect([("UNRELATED", "1")]).unwrap())
}

#[test]
fn views_are_shown_if_they_are_new_or_were_asked_for() {
    let views = |settings: &str| {
        let plan = job(&format!("nodes=2 devices_per_node=4 {settings}")).plan().unwrap();
        shown_views(&plan).iter().map(|view| view.name()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(views("strategy=full"), "");
    assert_eq!(views("tp=2"), "dp");
    assert_eq!(views("tp=2 communicators=loss"), "dp loss");
    assert_eq!(views("strategy=full ep=8"), "ep edp_shard");
}

#[test]
fn a_front_end_spells_the_settings_of_findings() {
    let report = report::plan(&job("world=16"), &PlanOptions::new()).unwrap();
    let spelt = report.spelt(|setting| Some(format!("{}=", setting.key())));
    let json = serde_json::to_value(&spelt).unwrap();
    let fix = json["findings"][0]["fix"].as_str().unwrap();
    assert!(fix.contains("devices_per_node=") && !fix.contains('`'), "{fix}");
    assert!(report.findings()[0].fix().contains("`devices_per_node`"));
}

#[test]
fn a_reshard_needs_a_shape() {
    let options = AxesOptions::new(Rules::new())
        .mesh(Mesh::new([("a", 2)]).unwrap())
        .reshard_to(vec![vec!["a".to_owned()]]);
    let diagnostic = report::axes(&options).unwrap_err().diagnostic();
    assert_eq!(diagnostic.settings()[0].key(), "shape");
    assert!(report::axes(&options.shape(vec![4])).unwrap().summary().reshard().is_some());
}

#[test]
fn back_ends_parse_from_their_names() {
    for &backend in BackendChoice::ALL {
        assert_eq!(backend.name().to_uppercase().parse(), Ok(backend));
    }
    let refusal = "ncl".parse::<BackendChoice>().unwrap_err();
    assert!(refusal.fix().unwrap().as_str().contains("did you mean \"nccl\""), "{refusal}");
}

/// Sums the ranks of the world, unless rank 1 is to give up first.
struct SumOfRanks {
    gives_up: bool,
}

impl Program for SumOfRanks {
    type Output = u32;
    type Summary = (Option<u32>, Vec<String>);

    fn prepare(&mut self, _: &Job, plan: Plan, _: &RunInfo) -> Result<Plan, ReportError> {
        Ok(plan)
    }

    fn work<B: Backend>(&self, mesh: &OpenMesh<B>) -> Result<u32, ReportError> {
        if self.gives_up && mesh.rank().0 == 1 {
            mesh.abort("it was told to");
        }
        let stream = mesh.stream()?;
        let value = mesh.allocate::<u32>(1)?;
        mesh.upload(&[mesh.rank().0], &value, &stream)?;
        mesh.communicator("world")?.all_reduce(&value, &value, ReduceOp::Sum, &stream)?;
        Ok(mesh.download(&value, &stream)?[0])
    }

    fn summarize(self, sum: Option<u32>, run: RunInfo) -> (Self::Summary, Vec<Finding>) {
        ((sum, run.hosts().to_vec()), Vec::new())
    }
}

#[test]
fn the_driver_runs_a_program_of_your_own() {
    let outcome = driver().run(|| Ok(job("hosts=a,a,b,b")), SumOfRanks { gives_up: false });
    let report = outcome.unwrap().finish();
    assert_eq!(report.summary(), &(Some(6), vec!["a".to_owned(), "b".to_owned()]));
    assert_eq!(report.findings(), []);
}

#[test]
fn a_failure_to_communicate_is_a_finding_and_bad_input_an_error() {
    let outcome = driver().run(|| Ok(job("hosts=a,a,b,b")), SumOfRanks { gives_up: true }).unwrap();
    assert!(outcome.errors_to_show().map(Finding::code).eq(["rank-failed"]));
    assert_eq!(outcome.finish().summary().0, None);

    let refusal = driver().run(|| Ok(job("")), SumOfRanks { gives_up: false }).unwrap_err();
    assert!(matches!(refusal, ReportError::Job(_)), "{refusal}");
}
