use muster_core::explain::report::{JobUsage, Line, TaskUsage, Usage};

#[test]
fn tasks_count_toward_the_repository_whose_job_they_took() {
    let mut usage = Usage::default();
    for number in 1..=21 {
        usage.tasks.insert(
            number.to_string(),
            TaskUsage { scope: "acme/*".into(), pool: "linux".into(), minutes: 2.0, cost: 0.5 },
        );
    }
    for number in 1..=20 {
        usage.jobs.insert(
            number.to_string(),
            JobUsage {
                repo: "acme/widgets".into(),
                pool: "linux".into(),
                wait_seconds: Some(f64::from(number)),
            },
        );
    }
    let report = usage.report();
    let busy = Line {
        name: "acme/widgets".into(),
        jobs: 20,
        wait_p50_seconds: Some(10.0),
        wait_p95_seconds: Some(19.0),
        minutes: 40.0,
        cost: 10.0,
    };
    let idle = Line { name: "acme/*".into(), minutes: 2.0, cost: 0.5, ..Line::default() };
    assert_eq!(report.repositories, [busy, idle]);
    assert_eq!((report.pools.len(), report.total.jobs, report.total.cost), (1, 20, 10.5));
}
