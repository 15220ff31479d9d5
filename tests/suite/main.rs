//! Communicators, through the public interface. What `on_every_back_end!` names is written once,
//! and runs on threads and on the double as the oldest and the newest NCCL. `cargo xtask test-nccl`
//! runs it on the real NCCL, and `cargo xtask test-launchers` on MPI.
#![cfg(target_os = "linux")]

/// Makes a test for each back end of each function that is generic over a [`Rig`].
macro_rules! on_every_back_end {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn threads() {
                super::$test::<crate::rig::OnThreads>();
            }

            #[test]
            fn nccl() {
                super::$test::<meshplan_tests::double::Devices>();
            }

            #[test]
            fn blocking_nccl() {
                super::$test::<crate::rig::NewestDevices>();
            }

            #[test]
            #[ignore = "needs the CPU rig around it"]
            fn real_nccl() {
                super::$test::<crate::on_processes::OnProcesses<meshplan::Nccl>>();
            }

            #[test]
            #[cfg(feature = "mpi")]
            #[ignore = "needs mpirun around it"]
            fn mpi() {
                super::$test::<crate::on_mpi::OnMpi>();
            }
        }
    )*};
}

mod arguments;
mod check;
mod collectives;
mod cuda;
mod faults;
mod features;
mod interop;
mod joining;
mod loading;
mod nccl;
#[cfg(feature = "mpi")]
mod on_mpi;
mod on_processes;
mod opening;
mod regrouping;
mod reshard;
mod rig;
mod stores;
mod threads;
mod trainer;
