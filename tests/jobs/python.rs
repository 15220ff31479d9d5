//! The Python package's test that needs a scheduler. `cargo xtask test-python srun` runs it.

use meshplan_tests::{processes::run_all, slurm::Slurm};

#[test]
#[ignore = "needs Slurm, a namespace and the Python package"]
fn trains_under_srun() {
    let (slurm, python) = (Slurm::start(), std::env::var("PYTHON").unwrap());
    let ended =
        run_all([slurm.line(&format!("{python} -m pytest tests/test_torch_training.py -k srun"))]);
    assert!(
        ended[0].code == Some(0) && ended[0].stdout.contains("1 passed"),
        "{}",
        ended[0].stdout
    );
}
