target_sources(tiercel PRIVATE addresses.cpp fit.cpp footprint.cpp group_transfers.cpp machine.cpp
                               micro_batches.cpp placement.cpp planner.cpp recipe_placer.cpp retention.cpp
                               schedule.cpp simulator.cpp step_program.cpp tier_hazards.cpp
                               transfer_programs.cpp usage.cpp)

# Passes that only read the weights.
target_sources(tiercel PRIVATE forward_writer.cpp generation_programs.cpp score_program.cpp)

# The machine's rates, and the choices that follow from them.
target_sources(
  tiercel
  PRIVATE batching_choice.cpp
          cluster.cpp
          estimate.cpp
          layout_search.cpp
          module_grid.cpp
          network_probes.cpp
          operation_timing.cpp
          paper_job.cpp
          processor_probes.cpp
          profile.cpp
          profile_file.cpp
          rates.cpp
          search.cpp
          search_space.cpp
          step_sketch.cpp
          storage_probe.cpp)
