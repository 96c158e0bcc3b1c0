def grade(data_source, solution_str, ground_truth, extra_info):
    return float(ground_truth in solution_str)
