target_sources(
  tiercel
  PRIVATE arena_budget.cpp
          budgeted_plan.cpp
          check/device_check.cpp
          check/findings.cpp
          check/operation_check.cpp
          check/operation_collectives.cpp
          check/operation_products.cpp
          check/operation_trial.cpp
          check/tiny_run.cpp
          cut_off_saves.cpp
          device_choice.cpp
          evaluation.cpp
          executor.cpp
          generation.cpp
          held_out.cpp
          inference_run.cpp
          least_memory.cpp
          memory_budget.cpp
          merge.cpp
          metrics_log.cpp
          model_source.cpp
          output_files.cpp
          ram_files.cpp
          rank_trainer.cpp
          row_scorer.cpp
          run_defaults.cpp
          run_files.cpp
          run_poller.cpp
          run_report.cpp
          same_job.cpp
          sampling.cpp
          settings.cpp
          shard_transfer.cpp
          step_counter.cpp
          step_cutter.cpp
          stream_feeder.cpp
          trace.cpp
          train.cpp
          untrained_rows.cpp)
add_subdirectory(checkpoint)

set_source_files_properties(check/device_check.cpp TARGET_DIRECTORY tiercel
                            PROPERTIES COMPILE_DEFINITIONS TIERCEL_VERSION="${PROJECT_VERSION}")

add_subdirectory(planning)
